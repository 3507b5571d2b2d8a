"""Points, maps and boxes as range images, on the device."""
