"""The custom op that anyattn adds to MAX graphs."""
