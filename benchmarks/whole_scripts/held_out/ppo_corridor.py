"""Train a PPO agent with GAE to leave a slippery corridor by its right-hand end."""

# part: other
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

NUM_ENVS, HORIZON = 4, 12
ITERATIONS, PPO_EPOCHS = 2, 3
GAMMA, GAE_LAMBDA, CLIP_RANGE = 0.97, 0.9, 0.1


# part: data
class Corridors:
    def __init__(self, count, seed):
        self.rng = np.random.default_rng(seed)
        self.position = self.rng.uniform(-0.5, 0.5, count)

    def observe(self):
        features = np.stack([self.position, 1 - np.abs(self.position)], axis=1)
        return torch.tensor(features, dtype=torch.float32)

    def step(self, action):
        self.position += 0.35 * (2 * action - 1) + self.rng.normal(0, 0.05, len(action))
        done = np.abs(self.position) >= 1
        reward = np.where(done, np.sign(self.position), -0.05)
        self.position[done] = self.rng.uniform(-0.5, 0.5, done.sum())
        return torch.tensor(reward, dtype=torch.float32), torch.tensor(done, dtype=torch.float32)


@torch.no_grad()
def collect_rollout(envs, actor, critic):
    transitions = []
    for _ in range(HORIZON):
        obs = envs.observe()
        policy = Categorical(logits=actor(obs))
        action = policy.sample()
        reward, done = envs.step(action.numpy())
        transitions.append((obs, action, policy.log_prob(action), critic(obs).squeeze(-1), reward, done))
    last_value = critic(envs.observe()).squeeze(-1)
    return [torch.stack(column) for column in zip(*transitions)], last_value


# part: loss
def estimate_advantages(rewards, values, dones, next_value):
    advantages = torch.zeros_like(rewards)
    running = torch.zeros_like(next_value)
    for t in reversed(range(len(rewards))):
        alive = 1.0 - dones[t]
        delta = rewards[t] + GAMMA * alive * next_value - values[t]
        running = delta + GAMMA * GAE_LAMBDA * alive * running
        advantages[t] = running
        next_value = values[t]
    return advantages


# part: other
torch.manual_seed(4)
actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
# part: data
envs = Corridors(NUM_ENVS, seed=40)
# part: optimizer
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, lr=0.02, eps=1e-5)

# part: loop
for iteration in range(ITERATIONS):
    # part: data
    (obs, actions, old_log_probs, values, rewards, dones), last_value = collect_rollout(envs, actor, critic)
    # part: loss
    advantages = estimate_advantages(rewards, values, dones, last_value)
    returns = advantages + values
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    # part: loop
    for _ in range(PPO_EPOCHS):
        # part: loss
        policy = Categorical(logits=actor(obs))
        ratio = torch.exp(policy.log_prob(actions) - old_log_probs)
        clipped_ratio = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
        policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()
        value_loss = (critic(obs).squeeze(-1) - returns).pow(2).mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + 0.5 * value_loss - 0.01 * entropy
        # part: loop
        optimizer.zero_grad()
        loss.backward()
        # part: clipping
        grad_norm = nn.utils.clip_grad_norm_(parameters, 0.25)
        # part: loop
        optimizer.step()
        # part: other
        clip_fraction = (ratio != clipped_ratio).float().mean()
        print(f"iter {iteration} | loss {loss.item():.6f} | norm {grad_norm:.4f} | clipped {clip_fraction:.2f}")
