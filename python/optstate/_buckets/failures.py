"""What the client's errors mean. Their text may quote a key or a token, so only a status and a code are passed on."""

import re
from typing import NamedTuple

from optstate._errors import StorageError

NO_CREDENTIALS = "no credentials"  # in place of a store's code
REQUEST_SIGNS = ("Error performing", "HTTP error", "request failed")  # in the text of a request's failure
_PASSING_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict", "NoSuchUpload"}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "ExpiredAuthenticationToken", "InvalidAuthenticationInfo"}
_NO_BUCKET_CODES = {"NoSuchBucket", "ContainerNotFound"}
_REGION_CODES = {"AuthorizationHeaderMalformed", "PermanentRedirect", "IllegalLocationConstraintException"}
_WAYS_OUT = {
    "RequestTimeTooSkewed": "set this machine's clock",
    "InvalidObjectState": "the object is archived, so restore it first",
    "BlobArchived": "the blob is archived, so rehydrate it first",
    **dict.fromkeys(_NO_BUCKET_CODES, "check the bucket's name and the endpoint, or make the bucket first"),
    **dict.fromkeys(_EXPIRED_CODES, "the credentials have expired, so renew them"),
    **dict.fromkeys(_REGION_CODES, "the bucket is in another region, so set AWS_REGION to that"),
}
_TRANSPORT_CAUSES = {
    "dns error": "its host name is unknown",
    "certificate": "its certificate is not trusted",
    "connection refused": "it refuses connections",
    "timed out": "it does not answer in time",
}


class MissingError(StorageError):
    """A file that was there is gone."""


class Failure(NamedTuple):
    status: int  # 0 if no answer came
    code: str
    retries: int  # that the client has made
    cause: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        text = str(error).partition("\n\nDebug source")[0]
        # The path comes before these words, and may hold any of them.
        reason = text.rpartition(" - Server returned")[2] if " - Server returned" in text else ""
        status = re.search(r"status code: (\d{3})", reason)
        code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", reason)
        retries = re.search(r", after (\d+) retries", text)
        detail = str(error).partition("\n\nDebug source")[2].lower()
        if "tokenrequest" in detail or "tokenresponse" in detail:
            return cls(0, NO_CREDENTIALS, 0, "")
        cause = next((words for sign, words in _TRANSPORT_CAUSES.items() if sign in detail), "the connection broke")
        if one_of_many := re.search(r"request failed for key .*\(code: (\w{1,60})\)$", text, re.DOTALL):
            word = one_of_many[1]
            return cls(int(word) if word.isdigit() else 403 if word == "AccessDenied" else 500, "", 0, "")
        if "redirect without LOCATION" in text:
            return cls(301, "PermanentRedirect", 0, "")
        return cls(int(status[1]) if status else 0, code[1] if code else "", int(retries[1]) if retries else 0, cause)

    @property
    def is_missing_file(self) -> bool:
        return self.status == 404 and self.code not in _NO_BUCKET_CODES | _PASSING_CODES

    @property
    def may_be_expired(self) -> bool:
        """The answer to a HEAD has no body, and so no code."""
        return self.code in _EXPIRED_CODES or self.status == 401 or (self.status in (400, 403) and not self.code)

    @property
    def is_other_region(self) -> bool:
        return self.code in _REGION_CODES

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 408, 429, 500, 502, 503, 504) or self.code in _PASSING_CODES

    def describe(self) -> str:
        if self.code == NO_CREDENTIALS:
            return "no credentials could be had; set the cloud's variables for them, or give this machine a role"
        if not self.status:
            return f"no whole answer came from the store: {self.cause}; check the endpoint and the network"
        way_out = _WAYS_OUT.get(self.code) or (
            "check the credentials, and that they may list, read, write and delete there"
            if self.status in (400, 401, 403)
            else "check the bucket's name and the endpoint"
            if self.status == 404
            else "it did so at every retry, so try again later"
            if self.may_pass
            else "check the endpoint"
        )
        return f"the store answered {f'{self.status} {self.code}'.strip()}; {way_out}"
