"""The API. An adapter such as `openai` turns a body into a request of `protocol`, `pipeline` runs
it, and the adapter writes the events that come back as its own JSON. `app` lists the adapters.
"""
