"""GPT-2, its loss, its adapters, and Hugging Face folders."""
