# The tests of the device modules.
