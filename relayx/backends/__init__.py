"""The `Backend` contract, and the back ends that come with relayx."""
