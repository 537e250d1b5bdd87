"""The gate's requests. A reply of any other shape than the one expected is a ProbeError."""

import ssl
from typing import Any

import httpx

from tuner.config.secrets import scrub
from tuner.server.seam import Endpoint


class ProbeError(Exception):
    """The server gave no usable reply. The message is short and holds no secret."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def too_long(self) -> bool:
        return self.status in (400, 413) and any(word in str(self) for word in ("length", "too long"))


def one_line(text: str) -> str:
    """Another program's words, made short and safe for a terminal."""
    return " ".join("".join(one if one.isprintable() else " " for one in text[:1000]).split())[:200]


class Client:
    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._endpoint = endpoint
        # Loading the certificate store is slow, and plain HTTP has no use for it.
        tls = endpoint.url.startswith("https")
        self.http = httpx.AsyncClient(
            base_url=endpoint.url,
            headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {},
            verify=ssl.create_default_context(cafile=endpoint.ca_file) if endpoint.ca_file else tls,
            trust_env=endpoint.trust_env,
            timeout=timeout_s,
            limits=httpx.Limits(max_keepalive_connections=0),  # vLLM closes idle connections unannounced
        )

    async def post(self, path: str, **body: Any) -> dict[str, Any]:
        try:
            response = await self.http.post(path, json={"model": self._endpoint.model, **body})
        except httpx.HTTPError as error:
            raise ProbeError(f"{path} gave no reply ({type(error).__name__})") from None
        if response.status_code != 200:
            secrets = [self._endpoint.api_key] if self._endpoint.api_key else []
            text = one_line(scrub(response.text, secrets))
            raise ProbeError(f"{path} answered HTTP {response.status_code}: {text}", response.status_code)
        try:
            reply = response.json()
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise ProbeError(f"{path} did not answer with a JSON object", 200)
        return reply

    async def choice(self, path: str, **body: Any) -> dict[str, Any]:
        """The first choice of a greedy generation."""
        choices = (await self.post(path, temperature=0, stream=False, **body)).get("choices")
        if not isinstance(choices, list) or not choices or not isinstance(choices[0], dict):
            raise ProbeError(f"{path} answered with no choices", 200)
        return choices[0]

    async def count_tokens(self, text: str) -> int | None:
        try:
            count = (await self.post("/tokenize", prompt=text)).get("count")
        except ProbeError:
            return None
        return count if isinstance(count, int) and count > 0 else None
