from .builtin import bernoulli as bernoulli
from .builtin import linear as linear
from .builtin import logistic as logistic
from .builtin import poisson as poisson
from .neural import neural as neural
from .recipes import from_recipe as from_recipe
