apiVersion: v2
name: baton
description: A server for language models that runs prefill and decode on separate workers
type: application
version: 0.1.0
appVersion: 0.1.0
