"""The device's side of speculative decoding: one `DraftRunner` for each kind of draft model."""
