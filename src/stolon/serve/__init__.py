"""An HTTP server that answers for a language model as OpenAI's API does."""
