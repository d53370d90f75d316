"""What adapters and the pipeline exchange: requests, events and errors, in no API's own form."""
