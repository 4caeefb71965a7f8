"""The `parcomp` command. Help and plan errors must not wait for torch, so it is imported late."""
