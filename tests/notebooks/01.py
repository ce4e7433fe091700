"""Run as the last cell of notebook 1, after its solutions."""

import families
import tiny
from live_kernel import left_on_screen

assert min(run.validation_losses.values()) < run.validation_losses[0]
assert gpt2nb.load(folder).perplexity(other) == run.model.perplexity(other)
assert (len(set(timid)), len(set(bold))) == (1, 3)
assert judged.after["loss"] < judged.before["loss"]

# The dashboard left its chart, and the kernel can go on to train a model of another family.
updated = [each["content"]["data"] for each in displayed if each["msg_type"] == "update_display_data"]
(chart,) = [each for each in updated if "image/png" in each]
assert chart in left_on_screen(displayed)

llama = families.folder("llama", num_hidden_layers=1)
losses = gpt2nb.finetune(llama, tiny.TEXT, lr=0.01, batch_size=4, context=32, validation=0).losses
assert losses[-1] < losses[0]
