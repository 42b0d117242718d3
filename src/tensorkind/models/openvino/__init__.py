"""OpenVINO's IR: a graph in XML, with its weights in a .bin file beside it."""
