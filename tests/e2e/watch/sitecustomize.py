"""On PYTHONPATH, this records and refuses any Python process's attempt to leave the machine."""

import os
import sys

LOCAL = {None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::", os.uname().nodename}


def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in LOCAL:
        with open(os.environ["CONTACT_LOG"], "a") as log:
            print("contact", host, sys.argv, file=log)
        raise OSError(f"{host} is outside")


with open(os.environ["CONTACT_LOG"], "a") as log:
    print("watching", sys.orig_argv[:3], file=log)
sys.addaudithook(watch)
