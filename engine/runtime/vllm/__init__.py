"""Samples with vLLM servers, behind a proxy process that speaks the workers' wire protocol."""
