"""Networks: the gated block, tokenizers, read-outs, extractors and policies."""
