"""How pure code acts: it fills an outbox, which a real shell or the simulator empties."""

from dataclasses import dataclass, field

from kvtransfer.messages import Address, Message
from kvtransfer.transport import Write


@dataclass
class Outbox:
    """The messages and writes that the pure core has decided on, until its shell does them."""

    messages: list[tuple[Address, Message]] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    replace_agent: bool = False
    fatal: str | None = None  # why this process must end

    @property
    def is_empty(self) -> bool:
        return not (self.messages or self.writes or self.replace_agent or self.fatal)

    def send(self, to: Address, message: Message) -> None:
        self.messages.append((to, message))

    def take(self) -> "Outbox":
        """Return what has gathered, and empty the outbox. `fatal` stays set."""
        taken = Outbox(self.messages, self.writes, self.replace_agent, self.fatal)
        self.messages, self.writes, self.replace_agent = [], [], False
        return taken
