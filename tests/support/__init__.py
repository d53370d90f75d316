"""What the tests share. No result may depend on the machine's speed or on a stalled thread.

These things would vary, and each has a way to hold it still:

- The router weighs a fetch by measured times, which changes `cached_tokens`. `Rig` and
  `LocalServer` hide those times, unless a `Rig` has `uses_latency=True`. For `baton serve`, use
  the `env` of a `Steadier`.
- Engines step on while a message, a write or a copy waits for its thread. A `Rig` waits for
  those. With a `LocalServer`, hold `pause` and call `step_until`.
- An idle worker's status changes, since its latency model is published up to 0.5 s late. Hold
  `pause` across the looks that are compared.
- A stream ends before the test has killed its worker. `Steadier.braking()` slows each step.
"""
