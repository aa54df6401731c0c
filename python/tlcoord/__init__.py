"""tlcoord for Python programs.

`tlcoord.torch.State` and `tlcoord.transformers.attach` keep a program's state through failures. `tlcoord.Client`
submits and follows jobs. Every Python in a rank imports this file as it starts, so it imports nothing itself.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tlcoord.client import Client as Client


def __getattr__(name: str) -> object:
    if name != "Client":
        raise AttributeError(f"module 'tlcoord' has no attribute '{name}'")
    from tlcoord import client

    return client.Client
