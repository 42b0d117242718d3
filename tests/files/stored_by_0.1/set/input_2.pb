2=1+12a,"b"
c2的Bstrings