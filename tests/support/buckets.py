"""A folder in a bucket, as AWS's own client sees it, and ranks that can reach it."""

import multiprocessing
import os
from pathlib import Path

from optstate import _native
from support.ranks import run_ranks


def command(*words):
    """Runs the command line in this process, which saves starting an interpreter. Returns its exit status."""
    return _native.run_command((b"optstate", *(os.fsencode(str(word)) for word in words)))


class Folder:
    def __init__(self, client, bucket, key):
        self.client, self.bucket, self.key = client, bucket, key
        self.url = f"s3://{bucket}/{key}"

    def __str__(self):
        return self.url

    def __truediv__(self, name):
        return Folder(self.client, self.bucket, f"{self.key}/{name}")

    def files(self):
        """The size of each, by its name from here."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=f"{self.key}/")
        found = (each for page in pages for each in page.get("Contents", []))
        return {each["Key"][len(self.key) + 1 :]: each["Size"] for each in found if not each["Key"].endswith("/")}

    def unfinished_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])
        return [each["Key"] for each in uploads if each["Key"].startswith(self.key)]

    def read(self):
        return self.client.get_object(Bucket=self.bucket, Key=self.key)["Body"].read()

    def write(self, data):
        self.client.put_object(Bucket=self.bucket, Key=self.key, Body=data)

    def remove(self):
        self.client.delete_object(Bucket=self.bucket, Key=self.key)

    def clear(self):
        for name in self.files():
            (self / name).remove()

    def upload(self, source):
        for file in [source] if source.is_file() else (each for each in source.rglob("*") if each.is_file()):
            (self if file == source else self / file.relative_to(source).as_posix()).write(file.read_bytes())
        return self

    def download(self, target):
        for name in self.files():
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            Path(target, name).write_bytes((self / name).read())
        return target


def _with_variables(variables, function, *arguments):
    os.environ.update(variables)
    return function(*arguments)


def _variables():
    """A fork server's children have those of the time when it started."""
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "OPTSTATE_"))}


def on_ranks(ranks, function, *arguments, **options):
    return run_ranks(ranks, _with_variables, _variables(), function, *arguments, **options)


def job(function, *arguments):
    """A process that is not started yet."""
    context = multiprocessing.get_context("forkserver")
    return context.Process(target=_with_variables, args=(_variables(), function, *arguments))
