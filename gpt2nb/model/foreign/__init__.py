"""What it takes to read and run other programs' models: those of transformers, and the files of bitsandbytes."""
