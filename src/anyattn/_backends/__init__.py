"""Ways of computing a problem. Each one implements `protocol.Backend`."""
