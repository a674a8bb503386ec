"""Messages generated from narrowcast.proto."""
