"""The CPU back end in C, compiled at start-up for the processor and the shape of the model."""
