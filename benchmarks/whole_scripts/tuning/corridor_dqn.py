"""Double DQN in a slippery corridor, with a replay buffer and a soft-updated target network."""

# part: other
import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

random.seed(3)
torch.manual_seed(3)


# part: data
class Corridor:
    """Action 0 goes left and action 1 goes right. The left end is a pit and the right end is the goal."""

    length = 7

    def observe(self):
        return np.eye(self.length, dtype=np.float32)[self.position]

    def reset(self):
        self.position = random.randint(2, self.length - 3)
        return self.observe()

    def step(self, action):
        move = 2 * action - 1
        if random.random() < 0.1:
            move = -move
        self.position += move
        if self.position == 0:
            return self.observe(), -1.0, True
        if self.position == self.length - 1:
            return self.observe(), 1.0, True
        return self.observe(), -0.05, False


def sample(buffer, batch_size):
    states, actions, rewards, next_states, dones = zip(*random.sample(buffer, batch_size))
    states = torch.from_numpy(np.stack(states))
    next_states = torch.from_numpy(np.stack(next_states))
    return states, torch.tensor(actions), torch.tensor(rewards), next_states, torch.tensor(dones).float()


# part: other
def make_q_network():
    return nn.Sequential(nn.Linear(Corridor.length, 32), nn.Tanh(), nn.Linear(32, 2))


q_net = make_q_network()
# part: averaging
tau = 0.1
target_net = make_q_network()
target_net.load_state_dict(q_net.state_dict())
# part: optimizer
optimizer = torch.optim.RMSprop(q_net.parameters(), lr=3e-3, alpha=0.95, eps=1e-4)
# part: loss
gamma = 0.95
# part: data
env = Corridor()
replay = deque(maxlen=160)
state = env.reset()

# part: loop
for update in range(6):
    # part: data
    epsilon = max(0.2, 1.0 - 0.2 * update)
    for _ in range(40):
        if random.random() < epsilon:
            action = random.randrange(2)
        else:
            with torch.no_grad():
                action = q_net(torch.from_numpy(state)).argmax().item()
        next_state, reward, done = env.step(action)
        replay.append((state, action, reward, next_state, done))
        state = env.reset() if done else next_state
    states, actions, rewards, next_states, dones = sample(replay, 32)

    # part: loss
    with torch.no_grad():
        best_actions = q_net(next_states).argmax(dim=1, keepdim=True)
        next_values = target_net(next_states).gather(1, best_actions).squeeze(1)
        td_targets = rewards + gamma * (1 - dones) * next_values
    q_values = q_net(states).gather(1, actions.unsqueeze(1)).squeeze(1)
    loss = F.smooth_l1_loss(q_values, td_targets)

    # part: loop
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    # part: averaging
    for target, online in zip(target_net.parameters(), q_net.parameters()):
        target.data.copy_(tau * online.data + (1.0 - tau) * target.data)

    # part: other
    print(f"update={update} epsilon={epsilon:.2f} td_loss={loss.item():.6f}")
