"""An actor and a critic, with advantages from NumPy, a target network and a schedule by hand."""

# part: other
import copy

import numpy as np
import torch
from torch import nn

CONFIG = {"steps": 6, "horizon": 8}
# part: loss
GAMMA = 0.9


# part: other
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.actor, self.critic = nn.Linear(4, 16), nn.Linear(16, 3), nn.Linear(16, 1)

    def forward(self, states):
        hidden = self.body(states).tanh()
        return self.actor(hidden), self.critic(hidden).squeeze(-1)


# part: data
def rollout(generator):
    states = generator.normal(size=(CONFIG["horizon"] + 1, 4))
    states = (states - 0.1) / 1.5
    actions = generator.integers(3, size=CONFIG["horizon"])
    rewards = states[1:, 0] + 0.5 * actions
    return torch.tensor(states, dtype=torch.float32), torch.tensor(actions), rewards


# part: loss
def advantages_of(rewards, values):
    found, last = np.zeros(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + GAMMA * values[t + 1] - values[t]
        last = delta + GAMMA * 0.95 * last
        found[t] = last
    return torch.tensor(found, dtype=torch.float32)


# part: other
def main():
    torch.manual_seed(0)
    agent, generator = Agent(), np.random.default_rng(0)
    target = copy.deepcopy(agent)
    # part: optimizer
    optimizer = torch.optim.SGD(agent.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    # part: loop
    for step in range(CONFIG["steps"]):
        # part: optimizer
        fraction = 1.0 - step / 12
        optimizer.param_groups[0]["lr"] = fraction * 0.1
        # part: data
        states, actions, rewards = rollout(generator)
        # part: loss
        with torch.no_grad():
            old_values = target(states)[1]
        advantages = advantages_of(rewards, old_values.numpy())
        returns = advantages + old_values[:-1]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-3)
        logits, values = agent(states[:-1])
        policy = torch.distributions.Categorical(logits=logits)
        policy_loss = -(policy.log_prob(actions) * advantages).mean()
        value_loss = 0.5 * (values - returns).pow(2).mean()
        loss = policy_loss + value_loss - 0.05 * policy.entropy().mean()
        # part: loop
        optimizer.zero_grad()
        loss.backward()
        # part: clipping
        limit = 0.25
        nn.utils.clip_grad_norm_(agent.parameters(), limit)
        # part: loop
        optimizer.step()
        # part: averaging
        if step % 2 == 0:
            for slow, fast in zip(target.parameters(), agent.parameters()):
                slow.data.copy_(0.1 * fast.data + 0.9 * slow.data)


# part: other
if __name__ == "__main__":
    main()
