"""The steps of a layer that treat each row alone: the input norm and the output gate."""
