"""The REST port: Patroni's API, and the calls between members."""
