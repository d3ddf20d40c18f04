"""What is computed: a call's validated meaning, apart from any way of computing it."""
