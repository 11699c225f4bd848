"""All that knows skorch: adapting a net, training it, seeding, and the cache."""
