"""All that knows skorch's habits."""
