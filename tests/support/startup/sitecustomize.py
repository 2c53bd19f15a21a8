"""For the processes of a test that runs whole commands in Triton's interpreter."""

from quick_interpreter import speed_up

speed_up()
