"""Each cloud's credentials, region and endpoint, from where its own tools take them."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from optstate._errors import StorageError

# The client's own limit is 30 s for a whole request, which a slow link would pass.
_TIMEOUTS = {"timeout": "1h", "read_timeout": "120s", "connect_timeout": "10s"}


def _options(*endpoints: str | None) -> Any:
    return {**_TIMEOUTS, "allow_http": any(each and each.lower().startswith("http://") for each in endpoints)}


class Cloud:
    largest_copy_bytes = 5 * 10**9
    finds_credentials_late = True  # at the first request

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket

    def connect(self, retries: Any) -> S3Store | GCSStore | AzureStore:
        """With fresh credentials."""
        raise NotImplementedError

    def find_region(self) -> bool:
        """After an answer that the bucket is elsewhere. Whether the next connection goes there."""
        return False

    def copy_in_parts(self, source: str, target: str, size: int) -> bool:
        """For a file of `largest_copy_bytes` or more. Whether it could."""
        return False

    def abort_uploads(self, key: str) -> None:
        """The client leaves an upload behind if one of its last parts fails, or the answer to its start is lost."""


class S3(Cloud):
    """botocore knows profiles, SSO, credential_process and every kind of role."""

    finds_credentials_late = False
    _region: str | None = None

    def connect(self, retries: Any) -> S3Store:
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        session = self._session = Session()
        config: Any = {"disable_tagging": True}
        try:
            region = self._region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
            endpoint = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
            is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
            credentials: Any = None if is_anonymous else session.get_credentials()
            if credentials:
                credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise StorageError(
                f"the AWS credentials could not be had ({type(error).__name__}); `aws sts get-caller-identity` says why"
            ) from None
        if not credentials and not is_anonymous:
            raise StorageError(
                "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or "
                "for a public bucket AWS_SKIP_SIGNATURE=true"
            )

        def provide() -> Any:
            keys = credentials.get_frozen_credentials()
            # botocore renews them 15 minutes before their end, and the client asks again 5 minutes before this.
            expiry = datetime.now(timezone.utc) + timedelta(minutes=6)
            named = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key, "token": keys.token}
            return {**named, "expires_at": expiry}

        config |= {"region": region} if region else {}
        config |= {"endpoint": endpoint} if endpoint else {}
        self._place = {"region_name": region, "endpoint_url": endpoint or os.environ.get("AWS_ENDPOINT")}
        options = _options(self._place["endpoint_url"])
        if bundle := session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(bundle).read_bytes()
        provider = provide if credentials else None
        return S3Store(
            self._bucket, config=config, client_options=options, retry_config=retries, credential_provider=provider
        )

    def _client(self) -> Any:
        from botocore.config import Config

        config = Config(retries={"total_max_attempts": 2}, connect_timeout=10, s3={"addressing_style": "path"})
        return self._session.create_client("s3", config=config, **self._place)

    def find_region(self) -> bool:
        try:
            answer = self._client().head_bucket(Bucket=self._bucket)
        except Exception as error:  # a refusal names the region too
            answer = getattr(error, "response", None) or {}
        self._region = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
        return self._region not in (None, self._place["region_name"])

    def copy_in_parts(self, source: str, target: str, size: int) -> bool:
        part_bytes = max(self.largest_copy_bytes // 10, -(-size // 10_000))

        def copy(at: int) -> dict[str, Any]:
            number = {"PartNumber": at // part_bytes + 1}
            origin = {"Bucket": self._bucket, "Key": source}
            span = f"bytes={at}-{min(at + part_bytes, size) - 1}"
            answer = client.upload_part_copy(**upload, **number, CopySource=origin, CopySourceRange=span)
            return {**number, "ETag": answer["CopyPartResult"]["ETag"]}

        try:
            client, upload = self._client(), {"Bucket": self._bucket, "Key": target}
            upload["UploadId"] = client.create_multipart_upload(**upload)["UploadId"]
            with ThreadPoolExecutor(8) as pool:
                parts = list(pool.map(copy, range(0, size, part_bytes)))
            client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        except Exception:  # some stores cannot. The library then reads and writes it, and reports what fails there
            self.abort_uploads(target)
            return False
        return True

    def abort_uploads(self, key: str) -> None:
        with contextlib.suppress(Exception):  # the failure that led here is the one to report
            client = self._client()
            for upload in client.list_multipart_uploads(Bucket=self._bucket, Prefix=key).get("Uploads", []):
                if upload["Key"] == key:
                    client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload["UploadId"])


class Google(Cloud):
    """The client finds application default credentials by itself."""

    largest_copy_bytes = 1 << 63

    def connect(self, retries: Any) -> GCSStore:
        settings: Any = {}
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            # Told to sign nothing, the client would still look for credentials before a put.
            settings["credential_provider"] = lambda: {"token": "none", "expires_at": None}
            settings["base_url"] = emulator if "://" in emulator else f"http://{emulator}"
        options = _options(settings.get("base_url"), os.environ.get("GOOGLE_BASE_URL"))
        return GCSStore(self._bucket, **settings, client_options=options, retry_config=retries)


class Azure(Cloud):
    """The client reads the variables of Azure's SDKs. Those of its command line have other names."""

    largest_copy_bytes = 0  # a copy there may go on after the answer

    def connect(self, retries: Any) -> AzureStore:
        pairs = (each.partition("=") for each in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
        fields = {name.strip(): value.strip() for name, _, value in pairs}
        given = {
            "account_name": fields.get("AccountName") or os.environ.get("AZURE_STORAGE_ACCOUNT"),
            "account_key": fields.get("AccountKey") or os.environ.get("AZURE_STORAGE_KEY"),
            "sas_key": fields.get("SharedAccessSignature"),
            "endpoint": fields.get("BlobEndpoint"),
        }
        if given["sas_key"] and given["endpoint"]:  # such a string need not name the account, but the client asks
            given["account_name"] = given["account_name"] or "account"
        if not given["endpoint"] and "EndpointSuffix" in fields:
            given["endpoint"] = f"https://{given['account_name']}.blob.{fields['EndpointSuffix']}"
        if not given["account_name"] and not os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
            raise StorageError("no storage account is named; set AZURE_STORAGE_ACCOUNT or a connection string")
        config: Any = {name: value for name, value in given.items() if value}
        options = _options(given["endpoint"], os.environ.get("AZURE_STORAGE_ENDPOINT"))
        return AzureStore(self._bucket, config=config, client_options=options, retry_config=retries)


CLOUDS = {"s3": S3, "gs": Google, "az": Azure}
