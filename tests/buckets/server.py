"""moto's S3 server, on loopback. It lists the requests that it gets, and can be told to stop taking them."""

import functools
import json
import logging
import os
import subprocess
import sys
import threading
import urllib.request
import uuid
from pathlib import Path


class S3:
    """`client` is boto3's, so that what a test sees of a bucket does not pass through hybrid."""

    def __init__(self):
        self.process = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.address = f"http://127.0.0.1:{int(self.process.stdout.readline())}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.address,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    @functools.cached_property
    def client(self):
        import boto3

        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
        return boto3.client("s3", endpoint_url=self.address, **keys)

    def bucket(self):
        """The URL of a new one."""
        self.client.create_bucket(Bucket=(name := f"b{uuid.uuid4().hex[:12]}"))
        return f"s3://{name}"

    def put(self, url, data):
        self.client.put_object(**_place(url), Body=data)
        return url

    def get(self, url):
        return self.client.get_object(**_place(url))["Body"].read()

    def delete(self, url):
        self.client.delete_object(**_place(url))

    def names(self, url):
        """Of all that is under it."""
        bucket, prefix = _place(f"{url}/").values()
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [found["Key"].removeprefix(prefix) for page in pages for found in page.get("Contents", ())]

    def upload(self, folder, url):
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.put(f"{url}/{file.relative_to(folder)}", file.read_bytes())
        return url

    def download(self, url, folder):
        for name in self.names(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.get(f"{url}/{name}"))
        return folder

    def control(self, writes_left=None, is_exclusive=True):
        """Gives the method, path and size of each request since the last call. Past `writes_left`, all are refused."""
        order = json.dumps({"writes_left": writes_left, "is_exclusive": is_exclusive}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.address}/_control", order) as answer:
            return json.load(answer)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()


def _place(url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _serve():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    store, lock, requests, orders = create_backend_app("s3"), threading.Lock(), [], {"writes_left": None}

    def answer(request):
        if request.path == "/_control":
            orders.update(json.loads(request.get_data()))
            seen, requests[:] = requests[:], []
            return Response(json.dumps(seen))
        if orders["writes_left"] is not None and request.method in ("PUT", "DELETE"):
            if orders["writes_left"] == 0:
                request.get_data()
                return Response("<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", 403)
            orders["writes_left"] -= 1
        if not orders.get("is_exclusive", True):
            request.environ.pop("HTTP_IF_NONE_MATCH", None)
        response = Response.from_app(store, request.environ, buffered=True)
        size = len(response.get_data()) if request.method == "GET" else request.content_length or 0
        requests.append([request.method, request.path, size])
        del requests[:-100_000]
        return response

    def application(environ, start_response):
        # moto's test and write of a conditional request are two steps.
        with lock:
            return answer(Request(environ))(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
