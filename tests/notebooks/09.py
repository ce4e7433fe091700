assert abs(preferred.losses[0] - dpo_loss(torch.zeros(2), torch.zeros(2)).item()) < 0.05
assert preferences.after["loss"] < preferences.before["loss"] and preferences.before["preferred_wins"] == 0
assert rewarded.settings["objective"] == "grpo" and len(rewarded.losses) == 3 and megabytes < 30
