"""Other libraries' optimizers: what each is here, and how it spells its settings and state. Internal."""
