"""Answers put together from replies, a module for each dialect."""

from collections.abc import Mapping

from gateway.runs.transcripts.base import Transcript
from gateway.runs.transcripts.completions import CompletionTranscript, EmbeddingsTranscript
from gateway.runs.transcripts.messages import MessagesTranscript
from gateway.runs.transcripts.responses import ResponsesTranscript

TRANSCRIPTS: Mapping[str, type[Transcript]] = {
    "chat": CompletionTranscript,
    "completions": CompletionTranscript,
    "embeddings": EmbeddingsTranscript,
    "responses": ResponsesTranscript,
    "messages": MessagesTranscript,
}
