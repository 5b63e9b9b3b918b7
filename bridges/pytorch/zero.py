from statetree.live import Bridge

BRIDGES: tuple[Bridge, ...] = ()
