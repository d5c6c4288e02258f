"""What `mx.rnn` and `mx.gluon.rnn` share."""
