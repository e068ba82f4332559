"""How each route words its reply. Field names and their order follow vLLM 0.32."""
