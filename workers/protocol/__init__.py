"""What an ingress and a worker share: messages, requests, capacity and the links between them."""
