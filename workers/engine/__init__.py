"""The worker process: start-up, sizing, the engine loop and the Ray actor around it."""
