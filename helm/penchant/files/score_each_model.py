"""What `helm test` runs: every model must score through the Service, for a user read from the store."""

import os
import sys

import httpx

key = os.environ.get("PENCHANT_API_KEYS", "").partition(",")[0].strip()
headers = {"Authorization": f"Bearer {key}"} if key else {}
server = httpx.Client(base_url=sys.argv[1], headers=headers, timeout=30, trust_env=False)


def ask(method, path, body=None):
    try:
        response = server.request(method, path, json=body)
    except httpx.TransportError as error:
        sys.exit(f"cannot reach {server.base_url}: {error}. Wait for the rollout, or read the pods' logs")
    if not response.is_success:
        sys.exit(f"{method} {path} got {response.status_code}: {response.text}")
    return response.json()


for model in ask("GET", "/v1/models")["models"]:
    question = {"model": model["name"], "user_id": "helm-test", "candidates": ["a", "b"]}
    reply = ask("POST", "/v1/score", question)
    if reply.get("degraded"):
        sys.exit("the server scores without histories, because it cannot reach its store")
    if len(reply["scores"]) != 2 or not all(0 <= score <= 1 for score in reply["scores"]):
        sys.exit(f"these are not two probabilities: {reply}")
    print(f"{model['name']} version {reply['version']} on {model['device']}: {reply['scores']}")
