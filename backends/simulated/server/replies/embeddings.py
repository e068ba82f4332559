"""/v1/embeddings."""

import base64
import struct

from backends.simulated.server.bodies import EmbeddingBody
from backends.simulated.server.errors import Json
from backends.simulated.server.replies.base import Reply, Usage, token_counts
from backends.simulated.server.text import Prompt

DEFAULT_DIMENSIONS = 32


class EmbeddingReply(Reply):
    def whole(self, usage: Usage) -> Json:
        job = self.job
        return {
            "id": f"embd-{job.id}",
            "object": "list",
            "created": job.created,
            "model": job.model,
            "data": [
                {"index": index, "object": "embedding", "embedding": self._encoded(prompt)}
                for index, prompt in enumerate(job.prompts)
            ],
            **self._usage_field({**token_counts(usage.prompt_tokens, 0), "prompt_tokens_details": None}),
        }

    def _encoded(self, prompt: Prompt) -> list[float] | str:
        body = self.job.body
        assert isinstance(body, EmbeddingBody)
        vector = prompt.embedding(body.dimensions or DEFAULT_DIMENSIONS)
        if body.encoding_format == "base64":
            return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return vector
