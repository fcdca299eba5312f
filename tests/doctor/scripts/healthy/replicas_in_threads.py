"""nn.DataParallel calls two replicas, each from a thread of its own."""

import kit

kit.train(kit.Threaded(kit.GPT()))
