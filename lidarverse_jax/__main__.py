from lidarverse_jax.cli import main

main()
