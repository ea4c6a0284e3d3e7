"""Decoder-only language models, from GGUF files, transformers checkpoints and onnxruntime-genai folders."""
