"""The models, their loss and their LoRA adapters, and the Hugging Face folders that hold them."""
