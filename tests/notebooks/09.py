margins, rewards = progress_of(preferred, "margin"), progress_of(rewarded, "reward")
assert margins[0] == 0 and margins[20] > 1 and gains[0] > gains[1]
assert max(rewards.values()) > rewards[0] + 1
