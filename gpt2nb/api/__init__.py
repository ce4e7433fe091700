"""The front door: wires the layers below into `load`, `finetune`, `train` and their results."""
