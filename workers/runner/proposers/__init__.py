"""The device's side of speculative decoding: one `DraftRunner` for each kind of draft model.

To add a kind, write a `StepwiseRunner` and its loading in `models/loading/drafts.py`. Name it in
`selection.py`, both here and in `core/drafts/`. Chains and trees then follow.
"""
