"""What runs in one worker: cache, scheduler, decoding, models, back ends and the actor."""
